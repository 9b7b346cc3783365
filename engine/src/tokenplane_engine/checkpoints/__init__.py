"""From a hub name or a folder to buffers on a device. Model folders are data: nothing in them is run."""
