"""What the tests of several folders share: references, cases and small models."""
