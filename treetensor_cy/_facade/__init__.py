"""The tree classes, and the torch namespace mirrored over them."""
