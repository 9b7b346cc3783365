"""One file for each family. A file here is found by itself: nothing else lists the families."""
