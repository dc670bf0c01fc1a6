"""What the scripts in tools/ and the tests share.

Importing a module needs only the standard library. The packages of tools/requirements.txt are imported by the
functions that use them, so that a script can read its flags first, and loads only what it uses.
"""
