"""Tables and lists beside images, read as people and spreadsheets save them."""
