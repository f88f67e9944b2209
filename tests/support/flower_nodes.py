"""Flower's runtime in miniature: numbered nodes that keep nothing between messages, and fail on request."""

import itertools
import pickle

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

from unskew.protos.messages import claim_identity

NODE_UNAVAILABLE = 5


class Nodes(Grid):
    """`before(node, request)` may return the content or Error of a reply, in place of the app's."""

    run = set_run = create_message = None

    def __init__(self, app, configs, run_config=None):
        claim_identity()
        self.app, self.run_config, self.before = app, run_config or {}, lambda node, request: None
        self.configs, self.requests, self.handled, self.replies = {}, {}, [], []
        self._numbers = itertools.count(100)
        for config in configs:
            self.start(config)

    def start(self, config):
        self.configs[node := next(self._numbers)] = config
        return node

    def get_node_ids(self):
        return list(self.configs)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(f"message-{next(self._numbers)}")
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.requests[ids[-1]] = pickle.dumps(message)
        return ids

    def pull_messages(self, message_ids):
        replies = [self._answer(pickle.loads(self.requests.pop(id_))) for id_ in message_ids]
        self.replies += replies
        return pickle.loads(pickle.dumps(replies))

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, request):
        node = request.metadata.dst_node_id
        if (instead := self.before(node, request)) is not None:
            return Message(instead, reply_to=request)
        if node not in self.configs:
            return Message(Error(NODE_UNAVAILABLE, "Node unavailable"), reply_to=request)
        self.handled.append((node, request.metadata.message_type))
        return self.app(request, Context(1, node, self.configs[node], RecordDict(), self.run_config))

    def serve(self, server_app):
        server_app(self, Context(1, 1, {}, RecordDict(), self.run_config))
