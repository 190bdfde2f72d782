package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/server"
)

// uninstall removes as much as it can, and names what it could not.
func uninstall(ctx context.Context, flags *config.Flags, log *zap.Logger, stay bool) error {
	unlock, err := lock(flags.RunDir)
	if stay && errors.Is(err, errLocked) {
		log.Info("waiting for the agent to stop")
		unlock, err = awaitLock(ctx, flags.RunDir)
	}
	if err != nil {
		return fmt.Errorf("stop the agent first: %w", err)
	}
	defer unlock()
	if err := removeAll(ctx, flags); err != nil {
		return fmt.Errorf("not all is removed; run this again once the cause is gone: %w", err)
	}
	log.Info("Plait is removed from this node; pods that used it have no network until they are recreated")
	if stay {
		return reportDone(ctx, flags.HealthAddress)
	}
	return nil
}

func awaitLock(ctx context.Context, runDir string) (unlock func(), err error) {
	const pollEvery = 100 * time.Millisecond
	for {
		unlock, err = lock(runDir)
		if !errors.Is(err, errLocked) || ctx.Err() != nil {
			return unlock, err
		}
		time.Sleep(pollEvery)
	}
}

func removeAll(ctx context.Context, flags *config.Flags) error {
	var failures []error
	for _, kind := range features {
		if kind.Disable != nil {
			failures = append(failures, kind.Disable(flags))
		}
	}
	failures = append(failures, bridge.Remove(ctx, flags.OVSRunDir))
	for _, kind := range features {
		if kind.Uninstall != nil {
			failures = append(failures, kind.Uninstall(ctx, flags))
		}
	}
	for _, path := range []string{feature.SocketPath(flags), filepath.Join(flags.RunDir, lockName)} {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			failures = append(failures, err)
		}
	}
	_ = os.Remove(flags.RunDir) // unless it holds more, or is a mount point
	return errors.Join(failures...)
}

// reportDone serves a readiness probe, by which a rollout shows that all nodes are clean.
func reportDone(ctx context.Context, address string) error {
	if address == "" {
		<-ctx.Done()
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	answer := func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "uninstalled") }
	return server.Serve(ctx, listener, http.HandlerFunc(answer))
}
