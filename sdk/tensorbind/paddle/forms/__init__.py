"""The table of the operator forms that have been compared with Paddle."""
