package rpcclient

import (
	"bytes"
	"compress/bzip2"
	"compress/zlib"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/google/uuid"
	amqp "github.com/rabbitmq/amqp091-go"
)

// The sizes hold both before and after decompression. Nesting is limited to 10,000 levels by encoding/json. A lower
// limit would let one port's free-form binding:profile spoil the answer that carries every tenant's networks.
const (
	maxRequestSize = 8 << 20
	maxReplySize   = 128 << 20
	maxNameLength  = 255 // of an AMQP short string
)

const (
	zlibEncoding  = "application/x-gzip" // kombu's name for zlib
	bzip2Encoding = "application/x-bz2"
)

// request is a call or a cast. Of the context, only what the server needs is written, and nothing is read: it can
// hold a user's token.
type request struct {
	Method    string          `json:"method"`
	Args      json.RawMessage `json:"args"`
	Version   string          `json:"version,omitempty"`
	Namespace string          `json:"namespace,omitempty"`
	UniqueID  string          `json:"_unique_id"`
	MessageID string          `json:"_msg_id,omitempty"`
	ReplyTo   string          `json:"_reply_q,omitempty"`
}

type adminRequest struct {
	request
	IsAdmin   bool     `json:"_context_is_admin"`
	RequestID string   `json:"_context_request_id"`
	Roles     []string `json:"_context_roles"`
}

func (r request) asAdmin() adminRequest {
	return adminRequest{request: r, IsAdmin: true, RequestID: "req-" + uuid.NewString(), Roles: []string{}}
}

type reply struct {
	Result json.RawMessage `json:"result"`
	// Failure is JSON text once more.
	Failure   *string `json:"failure"`
	Ending    bool    `json:"ending"`
	MessageID string  `json:"_msg_id"`
	UniqueID  string  `json:"_unique_id"`
}

type failure struct {
	Class     string   `json:"class"`
	Module    string   `json:"module"`
	Message   string   `json:"message"`
	Traceback []string `json:"tb"`
	Args      []string `json:"args"`
	Kwargs    struct{} `json:"kwargs"`
}

func encodeFailure(err error) *string {
	remote := &RemoteError{Class: "ValueError", Module: "builtins", Message: err.Error()}
	errors.As(err, &remote)
	text, _ := json.Marshal(failure{
		Class: remote.Class, Module: remote.Module, Message: remote.Message,
		Traceback: []string{}, Args: []string{remote.Message},
	})
	return new(string(text))
}

func decodeFailure(text string) error {
	var parsed struct{ Class, Module, Message string }
	if err := json.Unmarshal([]byte(text), &parsed); err != nil || parsed.Class == "" {
		return errors.New("the reply holds a malformed failure")
	}
	// An error that has crossed RPC before carries its traceback in its message.
	message, _, _ := strings.Cut(parsed.Message, "\nTraceback")
	return &RemoteError{Class: parsed.Class, Module: parsed.Module, Message: fmt.Sprintf("%.1000s", message)}
}

// envelope wraps a message, which travels as JSON text inside a JSON string.
type envelope struct {
	Version string   `json:"oslo.version"`
	Message jsonText `json:"oslo.message"`
}

type jsonText []byte

func (t jsonText) MarshalText() ([]byte, error) { return t, nil }

func (t *jsonText) UnmarshalText(text []byte) error {
	*t = append(jsonText{}, text...)
	return nil
}

func seal(message any, compress bool, limit int) (amqp.Publishing, error) {
	inner, err := json.Marshal(message)
	if err != nil {
		return amqp.Publishing{}, err
	}
	body, err := json.Marshal(envelope{Version: "2.0", Message: inner})
	if err != nil {
		return amqp.Publishing{}, err
	}
	if len(body) > limit {
		return amqp.Publishing{}, tooLarge(limit)
	}
	sealed := amqp.Publishing{
		ContentType: "application/json", ContentEncoding: "utf-8", DeliveryMode: amqp.Persistent, Body: body,
	}
	if compress {
		var packed bytes.Buffer
		writer, _ := zlib.NewWriterLevel(&packed, zlib.BestSpeed)
		if _, err := writer.Write(body); err != nil {
			return amqp.Publishing{}, err
		}
		if err := writer.Close(); err != nil {
			return amqp.Publishing{}, err
		}
		sealed.Headers, sealed.Body = amqp.Table{"compression": zlibEncoding}, packed.Bytes()
	}
	return sealed, nil
}

func tooLarge(limit int) error {
	return fmt.Errorf("the message is larger than the limit of %d MiB", limit>>20)
}

// unseal decodes a delivery's body into message. Its errors quote nothing of the body.
func unseal(headers amqp.Table, body []byte, limit int, message any) error {
	if len(body) > limit {
		return tooLarge(limit)
	}
	if encoding, _ := headers["compression"].(string); encoding != "" {
		var err error
		body, err = decompress(encoding, body, limit)
		if err != nil {
			return err
		}
	}
	var wrapped envelope
	if err := json.Unmarshal(body, &wrapped); err != nil {
		return fmt.Errorf("malformed envelope: %w", err)
	}
	if wrapped.Version != "" && wrapped.Message != nil {
		if !compatible("2.0", wrapped.Version) {
			return fmt.Errorf("unsupported envelope version %.16q", wrapped.Version)
		}
		body = wrapped.Message
	}
	if err := json.Unmarshal(body, message); err != nil {
		return fmt.Errorf("malformed message: %w", err)
	}
	return nil
}

func decompress(encoding string, body []byte, limit int) ([]byte, error) {
	var reader io.Reader
	var err error
	switch encoding {
	case zlibEncoding:
		reader, err = zlib.NewReader(bytes.NewReader(body))
	case bzip2Encoding:
		reader = bzip2.NewReader(bytes.NewReader(body))
	default:
		return nil, fmt.Errorf("unsupported compression %.64q", encoding)
	}
	if err == nil {
		body, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if err != nil {
		return nil, fmt.Errorf("decompress: %w", err)
	}
	if len(body) > limit {
		return nil, tooLarge(limit)
	}
	return body, nil
}

func newID() string {
	var random [16]byte
	_, _ = rand.Read(random[:])
	return hex.EncodeToString(random[:])
}
