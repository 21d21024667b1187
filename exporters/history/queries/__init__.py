"""The queries of history that the console and the commands share."""
