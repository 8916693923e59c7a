"""Backbones. A `Backbone` subclass with a `name`, in any module of this package, is registered under that name."""
