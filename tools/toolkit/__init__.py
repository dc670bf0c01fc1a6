"""What the scripts in tools/ and the tests share. It needs the standard library alone."""
