"""What the test folders share. No test folder imports from another.

The tests of core and of the plugins also run where there is no PyTorch, so this file imports nothing.
"""
