"""Comparison of two definitions of an op or a dialect.

Most formats can express only part of a contract, and an aspect that either format omits is not
compared. A reader names its format through the location of each definition: see `Origin` in
`opreg.extension`. Across formats, a port with any dtype or with no shape matches every port.
"""
