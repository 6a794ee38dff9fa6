package rpcclient

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
)

// tlsConfig reads the files anew for each connection, so that renewed certificates need no restart.
func (o *Options) tlsConfig(serverName string) (*tls.Config, error) {
	config := &tls.Config{ServerName: serverName, MinVersion: tls.VersionTLS12}
	if strings.EqualFold(o.TLSVersion, "tlsv1_3") {
		config.MinVersion = tls.VersionTLS13
	}
	if o.TLSCAFile != "" {
		pem, err := os.ReadFile(o.TLSCAFile)
		if err != nil {
			return nil, fmt.Errorf("ssl_ca_file: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("ssl_ca_file: %s holds no PEM certificate", o.TLSCAFile)
		}
	}
	if o.TLSCertFile != "" {
		pair, err := tls.LoadX509KeyPair(o.TLSCertFile, cmp.Or(o.TLSKeyFile, o.TLSCertFile))
		if err != nil {
			return nil, fmt.Errorf("ssl_cert_file and ssl_key_file: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	// crypto/tls can neither skip the name alone nor read a common name, so both checks are made here.
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		leaf, intermediates := state.PeerCertificates[0], x509.NewCertPool()
		for _, certificate := range state.PeerCertificates[1:] {
			intermediates.AddCert(certificate)
		}
		_, err := leaf.Verify(x509.VerifyOptions{Roots: config.RootCAs, Intermediates: intermediates})
		if err != nil || !o.TLSVerifyHostname {
			return err
		}
		return verifyName(*leaf, serverName)
	}
	return config, nil
}

// verifyName lets the common name count in a certificate that lists no DNS name, as OpenSSL does for the stock agents.
func verifyName(leaf x509.Certificate, name string) error {
	if len(leaf.DNSNames) == 0 && leaf.Subject.CommonName != "" {
		leaf.DNSNames = []string{leaf.Subject.CommonName}
	}
	if err := leaf.VerifyHostname(name); err != nil {
		return fmt.Errorf("%w; name the broker in transport_url as its certificate does, or set ssl_enforce_hostname_verification = false", err)
	}
	return nil
}
