package metadata

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"netagent/pkg/neutron"
)

const (
	// maxLineBytes is all that package http reads of a header.
	maxLineBytes = maxHeaderBytes + 4<<10
	// maxTargetBytes allows for every byte being escaped.
	maxTargetBytes = len("%00") * maxLineBytes
)

// Origin is the router or the network on which a request arrived.
type Origin struct{ Router, Network neutron.ID }

// Request is all that is passed on of a guest's request. It survives package json.
type Request struct {
	Origin
	// Namespace is where the request arrived. It is empty for one from a stock proxy.
	Namespace string
	Source    netip.Addr
	// SourceMAC sent the connection's first frame. It is nil where the kernel does not tell.
	SourceMAC *neutron.MAC `json:",omitzero"`
	Method    string
	// Target is the path and the query as in a request line, in ASCII.
	Target string
	Body   []byte
	// ConnectTimeout is for a connection to Nova or the stock agent.
	ConnectTimeout time.Duration
}

// ReadRequest copies the method, path, query and body, and nothing else. It returns a status for what it refuses.
func ReadRequest(w http.ResponseWriter, r *http.Request) (*Request, int) {
	target := targetOf(r.URL)
	if r.Method == http.MethodConnect || !strings.HasPrefix(r.URL.Path, "/") {
		return nil, http.StatusBadRequest
	}
	if r.ContentLength > maxBodyBytes || len(r.Method) > maxLineBytes || len(target) > maxTargetBytes {
		return nil, http.StatusRequestEntityTooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, http.StatusRequestEntityTooLarge
	} else if err != nil {
		return nil, http.StatusBadRequest
	}
	return &Request{Method: r.Method, Target: target, Body: body}, 0
}

// URL returns the target, with only a path and a query. It refuses a method, target or body that ReadRequest would not
// have produced, and so is the check for a request that comes from another process.
func (r *Request) URL() (*url.URL, error) {
	if len(r.Method) > maxLineBytes || len(r.Target) > maxTargetBytes || len(r.Body) > maxBodyBytes {
		return nil, errors.New("the request is too large")
	}
	if _, err := http.NewRequest(r.Method, "", nil); err != nil || r.Method == "" || r.Method == http.MethodConnect {
		return nil, fmt.Errorf("%.32q is no method for metadata", r.Method)
	}
	parsed, err := url.ParseRequestURI(r.Target)
	if err != nil || !strings.HasPrefix(r.Target, "/") || targetOf(parsed) != r.Target {
		return nil, fmt.Errorf("%.64q is not a path and a query", r.Target)
	}
	return parsed, nil
}

// targetOf escapes a query too, which package url leaves as it is: JSON would replace bytes that are not UTF-8.
func targetOf(asked *url.URL) string {
	var query []byte
	for _, b := range []byte(asked.RawQuery) {
		if b <= ' ' || b >= utf8.RuneSelf {
			query = fmt.Appendf(query, "%%%02X", b)
		} else {
			query = append(query, b)
		}
	}
	return (&url.URL{Path: asked.Path, RawPath: asked.RawPath, RawQuery: string(query)}).RequestURI()
}
