"""Importing this package registers the generators, one module per family of ops."""

from texeltwin.reference.op import import_families

import_families(__name__, __path__)
