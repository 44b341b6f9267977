"""array-api-strict, which allows nothing beyond the array API standard."""

from ..._modes import array_library

FRAMEWORK = array_library("array-api-strict")
