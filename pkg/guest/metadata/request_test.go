package metadata

import (
	"bufio"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"reflect"
	"strings"
	"testing"
	"time"
)

// read returns nil for what package http or ReadRequest refuses.
func read(sent string) (*Request, *url.URL) {
	received, err := http.ReadRequest(bufio.NewReader(strings.NewReader(sent)))
	if err != nil {
		return nil, nil
	}
	request, _ := ReadRequest(httptest.NewRecorder(), received)
	return request, received.URL
}

func TestTargetIsThePathAndQueryInASCII(t *testing.T) {
	for sent, want := range map[string]string{
		"/a%2Fb?x=%20&y": "/a%2Fb?x=%20&y", "http://user@other.test//a?b": "//a?b", "/\xff?\xff": "/%FF?%FF", "/a?": "/a",
		"/?" + strings.Repeat("\xff", maxLineBytes-2): "/?" + strings.Repeat("%FF", maxLineBytes-2),
	} {
		if got, _ := read("GET " + sent + " HTTP/1.0\r\n\r\n"); got == nil || got.Target != want {
			t.Errorf("%.64q gave %.64v", sent, got)
		}
	}
}

func TestURLRefusesWhatNoGuestCouldHaveSent(t *testing.T) {
	bad := []Request{{Method: "POST", Target: "/", Body: make([]byte, maxBodyBytes+1)}}
	for _, method := range []string{"", "CONNECT", "GET /", "GET\r\n", strings.Repeat("A", maxLineBytes+1)} {
		bad = append(bad, Request{Method: method, Target: "/"})
	}
	for _, target := range []string{
		"", "*", "a", "http://other.test/", "http:/a", "/a b", "/?a b", "/\r\n", "/?\x7f", "/%zz", "/?\xff", strings.Repeat("/", maxTargetBytes+1),
	} {
		bad = append(bad, Request{Method: "GET", Target: target})
	}
	for _, request := range bad {
		if _, err := request.URL(); err == nil {
			t.Errorf("accepted %.32q %.32q with %d bytes", request.Method, request.Target, len(request.Body))
		}
	}
}

// FuzzReadRequest checks that whatever is accepted passes JSON and URL unchanged.
func FuzzReadRequest(f *testing.F) {
	for _, target := range []string{"/a%2Fb?x=%20", "http://other.test//a%0d%0a", "/\xff?\xff#", "/a??", "///", "/%2f*"} {
		f.Add("POST " + target + " HTTP/1.1\r\nContent-Length: 1\r\n\r\n\xff")
	}
	f.Fuzz(func(t *testing.T, sent string) {
		request, asked := read(sent)
		if request == nil {
			return
		}
		request.Network, request.Namespace = "aaaaaaaa-0000-4000-8000-000000000000", "qdhcp"
		request.Source, request.ConnectTimeout = netip.MustParseAddr("fe80::1"), time.Second
		encoded, _ := json.Marshal(request)
		passed := new(Request)
		if err := json.Unmarshal(encoded, passed); err != nil || !reflect.DeepEqual(passed, request) {
			t.Fatalf("%+v became %+v: %v", request, passed, err)
		}
		target, err := passed.URL()
		if err != nil {
			t.Fatal(err)
		}
		sameQuery := reflect.DeepEqual(target.Query(), asked.Query())
		if target.RequestURI() != request.Target || target.EscapedPath() != asked.EscapedPath() || !sameQuery {
			t.Errorf("%s became %s", asked, target)
		}
	})
}

// FuzzURL checks that whatever is accepted could have come from ReadRequest.
func FuzzURL(f *testing.F) {
	f.Add("GET", "//other.test/a%2Fb?x=1")
	f.Fuzz(func(t *testing.T, method, target string) {
		parsed, err := (&Request{Method: method, Target: target}).URL()
		if err != nil {
			return
		}
		if *parsed != (url.URL{Path: parsed.Path, RawPath: parsed.RawPath, RawQuery: parsed.RawQuery}) {
			t.Errorf("more than a path and a query: %#v", parsed)
		}
		if got, _ := read(method + " " + target + " HTTP/1.0\r\n\r\n"); got == nil || got.Method != method || got.Target != target {
			t.Errorf("a guest's request would be %+v", got)
		}
	})
}
