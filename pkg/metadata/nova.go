package metadata

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"netagent/pkg/neutron"
)

// Nova is where Nova's metadata API is, and how to reach it. The files are read for each new connection, so a
// renewed certificate needs no restart.
type Nova struct {
	Host         string // nova_metadata_host
	Port         uint16 // nova_metadata_port
	HTTPS        bool   // nova_metadata_protocol
	SharedSecret string // metadata_proxy_shared_secret
	Insecure     bool   // nova_metadata_insecure
	CAFile       string // auth_ca_cert: a file, or a directory of them
	// CertFile and KeyFile (nova_client_cert, nova_client_priv_key) count only together.
	CertFile, KeyFile string
	// Absent is set for a topology file whose configuration names no Nova.
	Absent bool
}

// Check reports a TLS file that cannot be used.
func (n Nova) Check() error {
	if !n.HTTPS {
		return nil
	}
	_, err := n.tlsConfig()
	return err
}

func (n Nova) tlsConfig() (config *tls.Config, err error) {
	config = &tls.Config{InsecureSkipVerify: n.Insecure}
	if n.CAFile != "" && !n.Insecure {
		config.RootCAs, err = readAuthorities(n.CAFile)
		if err != nil {
			return nil, fmt.Errorf("auth_ca_cert: %w", err)
		}
	}
	if n.CertFile != "" && n.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(n.CertFile, n.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("nova_client_cert and nova_client_priv_key: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

func readAuthorities(path string) (*x509.CertPool, error) {
	files := []string{path}
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		files = append(files, filepath.Join(path, entry.Name()))
	}
	pool, found := x509.NewCertPool(), false
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil && len(entries) == 0 {
			return nil, err
		}
		found = pool.AppendCertsFromPEM(text) || found
	}
	if !found {
		return nil, fmt.Errorf("%s holds no certificate in PEM form", path)
	}
	return pool, nil
}

const maxResponseHeaderBytes = 64 << 10

// transport has no Proxy, so the environment cannot send guests' secrets elsewhere.
func (n Nova) transport() *http.Transport {
	dialer := new(net.Dialer)
	return &http.Transport{
		DialContext: guarded(dialer.DialContext),
		DialTLSContext: guarded(func(ctx context.Context, network, address string) (net.Conn, error) {
			config, err := n.tlsConfig()
			if err != nil {
				return nil, err
			}
			return (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, network, address)
		}),
		DisableCompression:     true,
		MaxIdleConnsPerHost:    8,
		IdleConnTimeout:        4 * time.Second, // below Apache's 5 s, so that Nova never closes one under a POST
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
	}
}

func (n Nova) address() string {
	return net.JoinHostPort(strings.Trim(n.Host, "[]"), strconv.Itoa(int(n.Port)))
}

// sign addresses a request to Nova on behalf of the port's machine.
func (n Nova) sign(request *http.Request, port neutron.Port) {
	request.URL.Scheme = "http"
	if n.HTTPS {
		request.URL.Scheme = "https"
	}
	request.URL.Host = n.address()
	signature := hmac.New(sha256.New, []byte(n.SharedSecret))
	signature.Write([]byte(port.DeviceID))
	request.Header.Set("X-Instance-ID", port.DeviceID)
	request.Header.Set("X-Tenant-ID", port.ProjectID)
	request.Header.Set("X-Instance-ID-Signature", hex.EncodeToString(signature.Sum(nil)))
}
