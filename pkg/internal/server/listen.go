// Package server is the agent's socket, and its port for health and metrics. Features add routes of their own.
package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
)

// Listen opens the socket, and the TCP port that serves health and metrics alone.
func (s *Server) Listen(socketPath string) error {
	_ = os.Remove(socketPath) // the lock shows that its agent is gone
	socket, err := net.Listen("unix", socketPath)
	if err == nil {
		err = os.Chmod(socketPath, 0o600)
	}
	if err != nil {
		return fmt.Errorf("open the agent's socket: %w", err)
	}
	s.socket = socket
	if s.deps.Flags.HealthAddress == "" {
		return nil
	}
	s.port, err = net.Listen("tcp", s.deps.Flags.HealthAddress)
	if err != nil {
		return errors.Join(fmt.Errorf("serve health and metrics (see --health-address): %w", err), socket.Close())
	}
	return nil
}

// Run serves what Listen has opened, until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error { return Serve(ctx, s.socket, s.socketRoutes()) })
	if s.port != nil {
		running.Go(func() error { return Serve(ctx, s.port, s.healthRoutes()) })
	}
	return running.Wait()
}

// Serve answers requests until ctx ends.
func Serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Minute,
		BaseContext:       func(net.Listener) context.Context { return ctx },
	}
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	defer stop()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
