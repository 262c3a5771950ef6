"""What `patch()` replaces, in one file for each library. A replacement leaves to the original any call that
it cannot do as well."""
