"""Reading data of any size as blocks of encoded rows. Nothing here knows of a model."""
