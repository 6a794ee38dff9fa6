package monitor

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"maps"
	"slices"

	"golang.org/x/time/rate"
)

// The limits on a process's log. A burst holds the trace of a crash.
const maxLineBytes, linesPerSecond, linesAtOnce = 16 << 10, 20, 500

// relayLog logs a process's lines as our own, and returns the last one that was plain text. It slows down for a process
// that writes too much, which then drops lines.
func relayLog(from io.Reader, log *slog.Logger) (lastPlain string) {
	reader, lines := bufio.NewReaderSize(from, maxLineBytes), rate.NewLimiter(linesPerSecond, linesAtOnce)
	for {
		line, _, err := reader.ReadLine()
		if err != nil {
			return lastPlain
		}
		_ = lines.Wait(context.Background())
		if !relayRecord(line, log) && len(line) > 0 {
			lastPlain = string(line)
			log.Error("standard error", "line", lastPlain)
		}
	}
}

func relayRecord(line []byte, log *slog.Logger) (isRecord bool) {
	var fields map[string]any
	var record struct {
		Level slog.Level
		Msg   string
	}
	if json.Unmarshal(line, &fields) != nil || json.Unmarshal(line, &record) != nil {
		return false
	}
	var attributes []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if !slices.Contains([]string{slog.TimeKey, slog.LevelKey, slog.MessageKey, "process"}, key) {
			attributes = append(attributes, slog.Any(key, fields[key]))
		}
	}
	log.LogAttrs(context.Background(), record.Level, record.Msg, attributes...)
	return true
}
