package process

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"
)

// osloHandler writes records as oslo.log does. The standard handlers render the attributes, and so quote them.
type osloHandler struct {
	attributes slog.Handler
	name       string
	sink       *osloSink
}

type osloSink struct {
	out    io.Writer
	asJSON bool

	mu sync.Mutex
	// attributes takes what the standard handler writes of one record.
	attributes bytes.Buffer
}

func newOsloHandler(out io.Writer, asJSON bool, level slog.Leveler) slog.Handler {
	sink := &osloSink{out: out, asJSON: asJSON}
	options := &slog.HandlerOptions{Level: level, ReplaceAttr: withoutHeader}
	if asJSON {
		return osloHandler{slog.NewJSONHandler(&sink.attributes, options), "netagent", sink}
	}
	return osloHandler{slog.NewTextHandler(&sink.attributes, options), "netagent", sink}
}

// withoutHeader drops the level and the message of a blank record, and keeps a caller's attributes of those names.
func withoutHeader(_ []string, attribute slog.Attr) slog.Attr {
	_, isLevel := attribute.Value.Any().(slog.Level)
	if attribute.Key == slog.LevelKey && isLevel || attribute.Key == slog.MessageKey && attribute.Value.String() == "" {
		return slog.Attr{}
	}
	return attribute
}

func (h osloHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.attributes.Enabled(ctx, level)
}

// WithAttrs puts the role into the logger's name.
func (h osloHandler) WithAttrs(attributes []slog.Attr) slog.Handler {
	var others []slog.Attr
	for _, attribute := range attributes {
		if attribute.Key == "role" {
			h.name = "netagent." + attribute.Value.String()
		} else {
			others = append(others, attribute)
		}
	}
	h.attributes = h.attributes.WithAttrs(others)
	return h
}

func (h osloHandler) WithGroup(name string) slog.Handler {
	h.attributes = h.attributes.WithGroup(name)
	return h
}

func (h osloHandler) Handle(ctx context.Context, record slog.Record) error {
	h.sink.mu.Lock()
	defer h.sink.mu.Unlock()
	blank := record
	blank.Time = time.Time{}
	blank.Message = ""
	h.sink.attributes.Reset()
	if err := h.attributes.Handle(ctx, blank); err != nil {
		return err
	}
	attributes := bytes.TrimSpace(h.sink.attributes.Bytes())
	levelName, levelNumber := pythonLevel(record.Level)
	if h.sink.asJSON {
		return json.NewEncoder(h.sink.out).Encode(osloRecord{
			Message: record.Message, Time: record.Time.Format(time.DateTime), Name: h.name, LevelName: levelName, LevelNumber: levelNumber,
			Created: float64(record.Time.UnixMicro()) / 1e6, Process: os.Getpid(), Extra: attributes,
		})
	}
	message := record.Message
	// The guest-services process chooses its messages, and a line break would let it forge a record.
	if strings.ContainsFunc(message, unicode.IsControl) {
		message = strconv.Quote(message)
	}
	line := fmt.Sprintf("%s %d %s %s [-] %s %s", record.Time.Format(time.DateTime+".000"), os.Getpid(), levelName, h.name, message, attributes)
	_, err := io.WriteString(h.sink.out, strings.TrimSuffix(line, " ")+"\n")
	return err
}

// osloRecord has the keys of oslo.log's JSON that mean something outside Python.
type osloRecord struct {
	Message     string          `json:"message"`
	Time        string          `json:"asctime"`
	Name        string          `json:"name"`
	LevelName   string          `json:"levelname"`
	LevelNumber int             `json:"levelno"`
	Created     float64         `json:"created"`
	Process     int             `json:"process"`
	Extra       json.RawMessage `json:"extra"`
}

func pythonLevel(level slog.Level) (name string, number int) {
	switch {
	case level < slog.LevelInfo:
		return "DEBUG", 10
	case level < slog.LevelWarn:
		return "INFO", 20
	case level < slog.LevelError:
		return "WARNING", 30
	}
	return "ERROR", 40
}
