"""From a file's bytes to pixels, with Pillow or with the native kernel."""
