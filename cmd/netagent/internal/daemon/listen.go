package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"syscall"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/metrics"
	"netagent/pkg/control"
)

func (d *daemon) listen() error {
	d.health = d.newHealth()
	usual := filepath.Join(d.runDirectory, control.SocketName(d.Config.Shared().StatePath, config.Names(d.Config.Roles)))
	socket, err := control.Listen(cmp.Or(d.Socket, usual))
	if err != nil {
		return fmt.Errorf("open the control socket: %w", err)
	}
	d.serve(socket, &http.Server{Handler: control.Handler(d)})
	if address := d.Config.Shared().MetricsAddress; address != "" {
		listener, err := net.Listen("tcp", address)
		if errors.Is(err, syscall.EADDRINUSE) && len(d.Config.Roles) == 1 {
			err = fmt.Errorf("%w; where each role has its own process, give each its own address, in its own file", err)
		}
		if err != nil {
			return errors.Join(fmt.Errorf("metrics_address: %w", err), socket.Close())
		}
		d.serve(metrics.Limit(listener), &http.Server{
			Handler: metrics.Handler(d.Status, d.health, d.calls), MaxHeaderBytes: 16 << 10,
			ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute,
		})
	}
	return nil
}

// serve adds a server whose failure does not end the daemon: tenants do not depend on it.
func (d *daemon) serve(listener net.Listener, server *http.Server) {
	server.ErrorLog = slog.NewLogLogger(d.log.Handler(), slog.LevelWarn)
	d.monitors = append(d.monitors, func(ctx context.Context) error {
		defer context.AfterFunc(ctx, func() { _ = server.Close() })()
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("no longer listening", "address", listener.Addr(), "error", err)
		}
		return nil
	})
}
