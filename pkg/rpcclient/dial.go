package rpcclient

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	dialTimeout  = 5 * time.Second
	loginTimeout = 10 * time.Second
	closeTimeout = 100 * time.Millisecond
)

// link is a logged-in connection. It keeps the socket, because closing that is the only thing that ends a write,
// or a wait for an answer, when the broker is silent or blocked.
type link struct {
	socket net.Conn
	amqp   *amqp.Connection
}

func dial(ctx context.Context, options *Options, host broker) (*link, error) {
	dialer := net.Dialer{Timeout: dialTimeout}
	socket, err := dialer.DialContext(ctx, "tcp", host.String())
	if err != nil {
		return nil, during(stageDial, err)
	}
	if options.Dialed != nil {
		socket = options.Dialed(socket.(*net.TCPConn))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, loginTimeout, errors.New("the broker does not answer"))
	defer cancel()
	disarm := context.AfterFunc(ctx, func() { socket.Close() })
	connection, err := login(ctx, socket, options, host)
	if !disarm() {
		err = during(stageLogin, context.Cause(ctx))
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return &link{socket: socket, amqp: connection}, nil
}

func login(ctx context.Context, socket net.Conn, options *Options, host broker) (*amqp.Connection, error) {
	if options.TLS {
		config, err := options.tlsConfig(host.host)
		if err != nil {
			return nil, during(stageTLS, err)
		}
		secured := tls.Client(socket, config)
		if err := secured.HandshakeContext(ctx); err != nil {
			return nil, during(stageTLS, err)
		}
		socket = secured
	}
	var credentials amqp.Authentication
	switch options.LoginMethod {
	case "EXTERNAL":
		credentials = &amqp.ExternalAuth{}
	case "PLAIN":
		credentials = &amqp.PlainAuth{Username: host.user, Password: host.password}
	default:
		credentials = &amqp.AMQPlainAuth{Username: host.user, Password: host.password}
	}
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(options.ConnectionName)
	connection, err := amqp.Open(socket, amqp.Config{
		SASL: []amqp.Authentication{credentials}, Vhost: host.vhost, Heartbeat: options.Heartbeat,
		Locale: "en_US", Properties: properties,
	})
	return connection, during(stageLogin, err)
}

// close runs tidy and takes its leave, if the broker lets it do so within closeTimeout.
func (l *link) close(tidy func()) {
	deadline := time.AfterFunc(closeTimeout, func() { l.socket.Close() })
	defer deadline.Stop()
	tidy()
	_ = l.amqp.Close()
	l.socket.Close()
}
