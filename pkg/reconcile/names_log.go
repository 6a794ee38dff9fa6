package reconcile

import (
	"context"
	"log/slog"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Logger returns a logger that adds the name and the project to each line about a router or a network.
func (n *Names) Logger(log *slog.Logger) *slog.Logger {
	return slog.New(namingHandler{Handler: log.Handler(), names: n})
}

type namingHandler struct {
	slog.Handler
	names *Names
	// about is set in a logger that belongs to one resource.
	about neutron.ID
}

func resourceOf(attribute slog.Attr) neutron.ID {
	if attribute.Key != inspect.KindRouter && attribute.Key != inspect.KindNetwork {
		return ""
	}
	return neutron.ID(attribute.Value.String())
}

// Handle adds at the end, so that what searches for a line's older words still finds them.
func (h namingHandler) Handle(ctx context.Context, record slog.Record) error {
	about := h.about
	record.Attrs(func(attribute slog.Attr) bool {
		if about == "" {
			about = resourceOf(attribute)
		}
		return about == ""
	})
	if about == "" {
		return h.Handler.Handle(ctx, record)
	}
	label := h.names.Of(about)
	record = record.Clone()
	if label.Name != "" {
		record.AddAttrs(slog.String("name", label.Name))
	}
	if label.ProjectID != "" {
		record.AddAttrs(slog.String("project", label.ProjectID))
	}
	return h.Handler.Handle(ctx, record)
}

func (h namingHandler) WithAttrs(attributes []slog.Attr) slog.Handler {
	for _, attribute := range attributes {
		if h.about == "" {
			h.about = resourceOf(attribute)
		}
	}
	h.Handler = h.Handler.WithAttrs(attributes)
	return h
}

func (h namingHandler) WithGroup(name string) slog.Handler {
	h.Handler = h.Handler.WithGroup(name)
	return h
}
