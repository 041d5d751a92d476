"""Scripts for other interpreters. They import nothing of tensorbind."""
