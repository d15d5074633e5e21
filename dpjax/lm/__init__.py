"""Language models: a Flax decoder or an OpenAI-compatible server to chat with, and an encoder."""

from dpjax.lm.chat import Chat, Local
from dpjax.lm.client import Server
from dpjax.lm.embedding import DEFAULT_ENCODER, embed
from dpjax.lm.hub import DEFAULT_MODEL, ModelError

__all__ = ["DEFAULT_ENCODER", "DEFAULT_MODEL", "Chat", "Local", "ModelError", "Server", "embed"]
