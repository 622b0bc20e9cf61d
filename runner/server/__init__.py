"""A trained model over HTTP. It needs the extra `serve`."""

from runner.server._request import Limits
from runner.server._serving import create_app, serve

__all__ = ["Limits", "create_app", "serve"]
