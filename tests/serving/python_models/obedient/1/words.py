SUFFIX = b"?"
