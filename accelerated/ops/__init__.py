"""Importing this package fills the registry of lowerings, one module per family of ops."""

from texeltwin.reference.op import import_families

import_families(__name__, __path__)
