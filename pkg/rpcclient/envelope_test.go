package rpcclient

import (
	"encoding/hex"
	"encoding/json"
	"reflect"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"pgregory.net/rapid"
)

func TestEnvelopeRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		args := rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "args")
		want := request{Method: rapid.String().Draw(t, "method"), Args: must(json.Marshal(args)), UniqueID: newID()}
		sealed := must(seal(want.asAdmin(), rapid.Bool().Draw(t, "compress"), maxRequestSize))
		var got request
		if err := unseal(sealed.Headers, sealed.Body, maxRequestSize, &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v, %v", got, err)
		}
	})
}

// bzipped is {"method":"m"}.
var bzipped = must(hex.DecodeString("425a6839314159265359d0aac87a0000061980100000100642840a2000220d03d41003048cad44b074f8bb9229c28486855643d0"))

func TestReadsBzip2(t *testing.T) {
	var got request
	if err := unseal(amqp.Table{"compression": bzip2Encoding}, bzipped, 100, &got); err != nil || got.Method != "m" {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzEnvelope(f *testing.F) {
	message := request{Method: "echo", Args: json.RawMessage("{}"), Version: "1.1"}
	f.Add("", must(seal(message, false, maxRequestSize)).Body)
	f.Add("", must(seal(reply{Failure: encodeFailure(ErrTimeout)}, false, maxRequestSize)).Body)
	f.Add(zlibEncoding, must(seal(message, true, maxRequestSize)).Body)
	f.Add(bzip2Encoding, bzipped)
	echo := listener{endpoints: []Endpoint{{Version: "1.4", Methods: map[string]Handler{
		"echo": func(args json.RawMessage) (any, error) { return args, nil },
	}}}}
	f.Fuzz(func(t *testing.T, compression string, body []byte) {
		headers := amqp.Table{"compression": compression}
		var asked request
		if unseal(headers, body, 1<<16, &asked) == nil {
			if result, err := echo.dispatch(asked, ""); err == nil && !json.Valid(result) {
				t.Errorf("the result is %q", result)
			}
		}
		var answer reply
		if unseal(headers, body, 1<<16, &answer) == nil && answer.Failure != nil && decodeFailure(*answer.Failure) == nil {
			t.Error("a failure passed for success")
		}
	})
}
