"""The dashboard's pages, which fetch nothing from other hosts. Its forms call the same service functions as the API."""
