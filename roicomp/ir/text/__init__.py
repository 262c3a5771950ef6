"""IR as text: parsing it, and printing it for people with names and locations."""
