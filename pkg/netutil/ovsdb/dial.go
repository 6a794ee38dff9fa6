package ovsdb

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
)

const defaultPort = "6640"

// dial connects to the first of the comma-separated remotes that answers.
func (o Options) dial(ctx context.Context) (net.Conn, error) {
	var failures []error
	for remote := range strings.SplitSeq(o.Remote, ",") {
		conn, err := o.dialOne(ctx, strings.TrimSpace(remote))
		if err == nil {
			return conn, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

func (o Options) dialOne(ctx context.Context, remote string) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: o.Timeout}
	scheme, address, _ := strings.Cut(remote, ":")
	switch strings.ToLower(scheme) {
	case "unix":
		return dialer.DialContext(ctx, "unix", address)
	case "tcp":
		return dialer.DialContext(ctx, "tcp", withPort(address))
	case "ssl":
		config, err := o.tlsConfig()
		if err != nil {
			return nil, err
		}
		return (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, "tcp", withPort(address))
	}
	return nil, fmt.Errorf("%q is not a unix:, tcp: or ssl: address", remote)
}

func withPort(address string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), defaultPort)
}

// tlsConfig reads the files anew for each connection, so that renewed certificates need no restart.
func (o Options) tlsConfig() (*tls.Config, error) {
	if o.KeyFile == "" || o.CertFile == "" || o.CAFile == "" {
		return nil, errors.New("ssl: needs a key, a certificate and a CA certificate")
	}
	certificate, err := tls.LoadX509KeyPair(o.CertFile, o.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("load %s and %s: %w", o.CertFile, o.KeyFile, err)
	}
	authority, err := os.ReadFile(o.CAFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(authority) {
		return nil, fmt.Errorf("%s holds no certificate", o.CAFile)
	}
	return &tls.Config{
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
		// Open vSwitch's certificates name no host. Like its own clients, check the chain and nothing else.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			intermediates := x509.NewCertPool()
			for _, link := range state.PeerCertificates[1:] {
				intermediates.AddCert(link)
			}
			_, err := state.PeerCertificates[0].Verify(x509.VerifyOptions{
				Roots: roots, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
			})
			return err
		},
	}, nil
}
