// Package rabbittest runs one real RabbitMQ for all tests of a package, inside the box of nettest.Main. It listens
// on every loopback address, so that 127.0.0.2 and 127.0.0.3 can stand for other hosts. A test can also have a
// cluster of its own.
package rabbittest

import (
	"sync"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/nettest"
)

// What a client needs to know. The password holds characters that a URL must escape.
const (
	Password    = "s3cr3t,?@+"
	Credentials = "agent:s3cr3t%2C%3F%40+"
	URL         = "rabbit://" + Credentials + "@127.0.0.1/cloud"

	// Dir holds ca.pem, which signed the broker's certificate for localhost and client.pem, and other-ca.pem.
	// Port 5671 speaks TLS and demands a client certificate, whose key is key.pem.
	Dir = "/run/rabbittest"
)

const setup = `mkdir -p ` + Dir + `; cd ` + Dir + `
openssl ecparam -name prime256v1 -genkey -noout -out key.pem
openssl ecparam -name prime256v1 -genkey -noout -out ca-key.pem
openssl req -x509 -key ca-key.pem -subj /CN=ca -out ca.pem
openssl req -x509 -key key.pem -subj /CN=other -out other-ca.pem
sign="openssl req -x509 -key key.pem -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=CA:FALSE"
$sign -subj /CN=localhost -addext subjectAltName=DNS:localhost -out server.pem
$sign -subj /CN=agent -out client.pem
echo '[rabbitmq_auth_mechanism_ssl].' >plugins
cat >rabbitmq.conf <<END
` + commonSettings + `
listeners.ssl.default = 5671
ssl_options.cacertfile = $PWD/ca.pem
ssl_options.certfile = $PWD/server.pem
ssl_options.keyfile = $PWD/key.pem
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = AMQPLAIN
auth_mechanisms.3 = EXTERNAL
END`

var shared = &Node{name: "rabbit", dir: Dir, port: 5672}

var setUp sync.Once

// Start makes sure that the broker runs. It ends with the box.
func Start(t testing.TB) {
	t.Helper()
	nettest.NeedRoot(t)
	setUp.Do(func() { nettest.Place("").Sh(t, "%s", setup) })
	shared.Start(t)
}

// Kill ends the broker as a crash would.
func Kill(t testing.TB) {
	t.Helper()
	shared.Kill(t)
}

// Control runs rabbitmqctl.
func Control(t testing.TB, arguments string) string {
	t.Helper()
	return shared.Control(t, arguments)
}

// Channel opens a plain AMQP channel, on a connection of its own that goes with the test.
func Channel(t testing.TB) *amqp.Channel {
	t.Helper()
	Start(t)
	return shared.Channel(t)
}
