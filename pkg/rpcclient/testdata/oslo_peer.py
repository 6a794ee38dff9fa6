"""An RPC server and client of the real oslo.messaging: oslo_peer.py TRANSPORT_URL TOPIC."""
import os
import sys

import oslo_messaging as messaging
from oslo_config import cfg
from oslo_messaging._drivers import impl_rabbit

url, topic = sys.argv[1:]
if "transient_quorum" in url and "rabbit_transient_quorum_queue" not in {o.name for o in impl_rabbit.rabbit_opts}:
    sys.exit(print("unsupported"))
cfg.CONF([])
messaging.set_transport_defaults(topic)
transport = messaging.get_rpc_transport(cfg.CONF, url)


class Adder:
    target = messaging.Target(version="1.2")

    def add(self, context, a, b):
        return a + b, context["is_admin"]


def serve(name):
    server = messaging.get_rpc_server(transport, messaging.Target(topic=name, server="python"), [Adder()], "threading")
    server.start()
    return server


servers = [serve(topic), serve(topic + "-idle")]
print("ready", flush=True)
sys.stdin.readline()

client = messaging.RPCClient(transport, messaging.Target(topic=topic, server="go"), timeout=30)


def outcome(method, version="1.4", **args):
    try:
        return client.prepare(version=version).call({"auth_token": "s3cr3t"}, method, **args)
    except messaging.RemoteError as error:
        return error.exc_type if "Endpoint does not support RPC" in error.value else error.value
    except Exception as error:
        return type(error).__name__.removesuffix("_Remote")


client.prepare(fanout=True, server=None).cast({}, "note", n=2)
print(outcome("echo", n=1), outcome("fail"), outcome("absent"), outcome("echo", "1.5"),
      outcome("oslo_rpc_server_ping", "1.0"), flush=True)
os._exit(0)
