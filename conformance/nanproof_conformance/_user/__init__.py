"""The checks of a user's own function: `assert_accurate` and `assert_conformant`."""
