SUFFIX = b"!"
