"""The stored form of results: versioned states that name no private class or attribute.

Every string key in this package is part of the format, and must not change once it is released.
"""
