package rabbittest

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/nettest"
)

// The programs on PATH are wrappers that switch to the user rabbitmq.
const programs = "/usr/lib/rabbitmq/bin/"

const commonSettings = `default_user = agent
default_pass = ` + Password + `
default_vhost = cloud
loopback_users = none
disk_free_limit.absolute = 1MB`

// Node is one RabbitMQ server.
type Node struct {
	name, dir string
	port      int

	mu     sync.Mutex
	server *exec.Cmd
	exited chan struct{}
}

// Address is the node's host and port.
func (n *Node) Address() string { return fmt.Sprintf("127.0.0.1:%d", n.port) }

func (n *Node) environment() string {
	return fmt.Sprintf(`cd %s; export HOME=$PWD RABBITMQ_NODENAME=%s@localhost RABBITMQ_NODE_PORT=%d \
RABBITMQ_MNESIA_BASE=$PWD/data RABBITMQ_LOG_BASE=$PWD RABBITMQ_CONFIG_FILE=$PWD/rabbitmq.conf \
RABBITMQ_ENABLED_PLUGINS_FILE=$PWD/plugins LANG=C.UTF-8 \
RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none"; `, n.dir, n.name, n.port)
}

// Start makes sure that the node runs and takes logins.
func (n *Node) Start(t testing.TB) {
	t.Helper()
	if exited, launched := n.launch(t); launched {
		n.awaitLogin(t, exited)
	}
}

func (n *Node) launch(t testing.TB) (exited <-chan struct{}, launched bool) {
	t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.server != nil {
		return n.exited, false
	}
	command := nettest.Place("").Command("%s", n.environment()+"exec "+programs+"rabbitmq-server >output 2>&1")
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	ended := make(chan struct{})
	n.server, n.exited = command, ended
	go func() {
		_ = command.Wait()
		close(ended)
	}()
	return ended, true
}

func (n *Node) awaitLogin(t testing.TB, exited <-chan struct{}) {
	t.Helper()
	// On a crowded machine it needs more than the minute that nettest.Eventually allows.
	for deadline := time.After(5 * time.Minute); ; {
		connection, err := n.dial()
		if err == nil {
			connection.Close()
			return
		}
		select {
		case <-time.After(100 * time.Millisecond):
			continue
		case <-deadline:
		case <-exited:
		}
		n.Kill(t)
		output, _ := os.ReadFile(n.dir + "/output")
		t.Fatalf("RabbitMQ takes no login: %v\n%s", err, output)
	}
}

// Kill ends the node as a crash would, if it runs.
func (n *Node) Kill(t testing.TB) {
	t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.server == nil {
		return
	}
	_ = syscall.Kill(-n.server.Process.Pid, syscall.SIGKILL) // It may have ended by itself.
	<-n.exited
	n.server = nil
}

// Control runs rabbitmqctl.
func (n *Node) Control(t testing.TB, arguments string) string {
	t.Helper()
	return nettest.Place("").Sh(t, "%s", n.environment()+programs+"rabbitmqctl --silent "+arguments)
}

func (n *Node) dial() (*amqp.Connection, error) {
	return amqp.DialConfig("amqp://"+n.Address()+"/cloud", amqp.Config{
		SASL: []amqp.Authentication{&amqp.PlainAuth{Username: "agent", Password: Password}},
	})
}

// Channel opens a plain AMQP channel, on a connection of its own that goes with the test.
func (n *Node) Channel(t testing.TB) *amqp.Channel {
	t.Helper()
	connection, err := n.dial()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { connection.Close() })
	channel, err := connection.Channel()
	if err != nil {
		t.Fatal(err)
	}
	return channel
}

// URLOf is a transport_url that lists the nodes.
func URLOf(nodes ...*Node) string {
	var hosts []string
	for _, n := range nodes {
		hosts = append(hosts, Credentials+"@"+n.Address())
	}
	return "rabbit://" + strings.Join(hosts, ",") + "/cloud"
}

// NewCluster starts nodes that form one cluster and go with the test. settings are lines of rabbitmq.conf.
func NewCluster(t testing.TB, size int, settings ...string) []*Node {
	t.Helper()
	nettest.NeedRoot(t)
	const firstPort = 5681
	lines := append([]string{commonSettings, "cluster_formation.peer_discovery_backend = classic_config"}, settings...)
	nodes := make([]*Node, size)
	for i := range nodes {
		name := fmt.Sprintf("node%d", i+1)
		nodes[i] = &Node{name: name, dir: "/run/rabbittest-" + name, port: firstPort + i}
		lines = append(lines, fmt.Sprintf("cluster_formation.classic_config.nodes.%d = %s@localhost", i+1, name))
	}
	exits := make([]<-chan struct{}, size)
	for i, n := range nodes {
		nettest.Place("").Sh(t, "rm -rf %[1]s; mkdir %[1]s; cd %[1]s; (umask 77; echo test >.erlang.cookie)\n"+
			"cat >rabbitmq.conf <<END\n%[2]s\nEND", n.dir, strings.Join(lines, "\n"))
		t.Cleanup(func() { n.Kill(t) })
		exits[i], _ = n.launch(t)
	}
	for i, n := range nodes {
		n.awaitLogin(t, exits[i])
	}
	nodes[0].Control(t, fmt.Sprint("await_online_nodes ", size))
	return nodes
}
