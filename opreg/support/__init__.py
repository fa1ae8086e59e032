"""Utilities that do not depend on any other opreg package."""
