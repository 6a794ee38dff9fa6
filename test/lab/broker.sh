# shellcheck shell=bash
# RabbitMQ: its nodes, and how Neutron's programs reach them. LAB_BROKERS counts the nodes; LAB_QUEUES is the kind of queue.

# Node N listens on port 5671 + N. Node 1's daemon is rabbitmq, and the others' are rabbitmqN.
broker_suffix() { (($1 == 1)) || echo "$1"; }
broker_port() { echo $((5671 + $1)); }
broker_node() { echo "rabbit$(broker_suffix "$1")@localhost"; }
broker_daemon() { echo "rabbitmq$(broker_suffix "$1")"; }
broker_runs() { [[ -e $LAB_DIR/pid/$(broker_daemon "$1") ]]; }

# LAB_BROKERS_LISTED keeps Neutron's programs on the first nodes, so that a test can fail another without them.
transport_url() {
  local n hosts=
  for n in $(seq "${LAB_BROKERS_LISTED:-$LAB_BROKERS}"); do hosts+=,lab:lab@$controller:$(broker_port "$n"); done
  echo "rabbit://${hosts#,}/"
}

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

# start_broker NUMBER. The nodes share a HOME, which holds the cluster's cookie.
start_broker() {
  local home=$LAB_DIR/rabbitmq dir n
  dir=$LAB_DIR/$(broker_daemon "$1")
  mkdir -p "$home" "$dir"
  [[ -e $home/.erlang.cookie ]] || (umask 77 && echo lab >"$home/.erlang.cookie")
  {
    printf 'default_user = lab\ndefault_pass = lab\nloopback_users = none\nlog.console = true\n'
    for n in $(seq "$LAB_BROKERS"); do
      ((LAB_BROKERS == 1)) || echo "cluster_formation.classic_config.nodes.$n = $(broker_node "$n")"
    done
  } >"$dir/rabbitmq.conf"
  spawn "$(broker_daemon "$1")" env HOME="$home" RABBITMQ_NODENAME="$(broker_node "$1")" \
    RABBITMQ_NODE_PORT="$(broker_port "$1")" RABBITMQ_MNESIA_BASE="$dir/data" \
    RABBITMQ_LOG_BASE="$dir" RABBITMQ_CONFIG_FILE="$dir/rabbitmq.conf" RABBITMQ_ENABLED_PLUGINS_FILE="$dir/plugins" \
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none" /usr/lib/rabbitmq/bin/rabbitmq-server
}

await_broker() { await 300 "RabbitMQ's node $1" bash -c "</dev/tcp/$controller/$(broker_port "$1")"; }

# start_brokers does not wait, so that the rest of the lab starts meanwhile.
start_brokers() {
  local n
  [[ $LAB_BROKERS == [1-9] ]] || die "LAB_BROKERS is from 1 to 9"
  for n in $(seq "$LAB_BROKERS"); do broker_runs "$n" || start_broker "$n"; done
}

await_brokers() {
  local n
  for n in $(seq "$LAB_BROKERS"); do await_broker "$n"; done
  ((LAB_BROKERS == 1)) || rabbitmqctl --silent await_online_nodes "$LAB_BROKERS"
}

# broker_service broker|brokerN stop|start. Without a number it means all nodes.
broker_service() {
  local n=${1#broker}
  case "$*" in
    "broker stop") for n in $(seq "$LAB_BROKERS"); do halt "$(broker_daemon "$n")" KILL group; done ;;
    "broker start") start_brokers; await_brokers ;;
    broker[1-"$LAB_BROKERS"]\ stop) halt "$(broker_daemon "$n")" KILL group ;;
    broker[1-"$LAB_BROKERS"]\ start) start_broker "$n"; await_broker "$n" ;;
    *) die "service broker|brokerN stop|start, with N from 1 to $LAB_BROKERS" ;;
  esac
}

# rabbitmqctl asks the first node that runs.
rabbitmqctl() {
  local n
  for n in $(seq "$LAB_BROKERS"); do ! broker_runs "$n" || break; done
  env HOME="$LAB_DIR/rabbitmq" /usr/lib/rabbitmq/bin/rabbitmqctl -n "$(broker_node "$n")" "$@"
}
