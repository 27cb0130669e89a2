"""The tier on disk: a folder of page files that is its own index, and that several servers may share."""
