# shellcheck shell=bash
# RabbitMQ: its nodes, and how Neutron's programs reach them. LAB_BROKERS counts the nodes; LAB_QUEUES is the kind of queue.

transport_url() { echo "rabbit://lab:lab@$controller:5672/"; }

# The keys of [oslo_messaging_rabbit]. Those of quorum are kolla-ansible's.
queue_options() {
  case $LAB_QUEUES in
    classic) ;;
    durable) echo 'amqp_durable_queues = true' ;;
    quorum)
      printf '%s = true\n' rabbit_quorum_queue rabbit_transient_quorum_queue rabbit_stream_fanout use_queue_manager
      echo 'rabbit_qos_prefetch_count = 50' ;;
    *) die "LAB_QUEUES is classic, durable or quorum" ;;
  esac
}

# start_brokers does not wait, so that the rest of the lab starts meanwhile.
start_brokers() {
  local dir=$LAB_DIR/rabbitmq
  mkdir -p "$dir"
  printf 'default_user = lab\ndefault_pass = lab\nloopback_users = none\nlog.console = true\n' >"$dir/rabbitmq.conf"
  spawn rabbitmq env HOME="$dir" RABBITMQ_NODENAME=rabbit@localhost RABBITMQ_MNESIA_BASE="$dir/data" \
    RABBITMQ_LOG_BASE="$dir" RABBITMQ_CONFIG_FILE="$dir/rabbitmq.conf" RABBITMQ_ENABLED_PLUGINS_FILE="$dir/plugins" \
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none" /usr/lib/rabbitmq/bin/rabbitmq-server
}

await_brokers() { await 180 RabbitMQ bash -c "</dev/tcp/$controller/5672"; }

# broker_service broker|brokerN stop|start
broker_service() {
  case "$*" in
    "broker stop" | "broker1 stop") halt rabbitmq KILL group ;;
    "broker start" | "broker1 start") start_brokers; await_brokers ;;
    *) die "service broker|brokerN stop|start" ;;
  esac
}

rabbitmqctl() { env HOME="$LAB_DIR/rabbitmq" /usr/lib/rabbitmq/bin/rabbitmqctl -n rabbit@localhost "$@"; }
