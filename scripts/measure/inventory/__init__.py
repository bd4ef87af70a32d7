"""Times the inventory commands as the number of findings grows."""
