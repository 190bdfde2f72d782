package capture

import (
	"cmp"
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"time"
)

// idleCheck is how soon a capture without packets notices that it is over.
const idleCheck = 100 * time.Millisecond

// Send captures on a link of this node, and writes what a Receiver reads. It ends with ctx, the link or a limit.
func Send(ctx context.Context, node, link string, options Options, out io.Writer) error {
	if err := options.Check(); err != nil {
		return err
	}
	snapLength := cmp.Or(options.SnapLength, MaxSnapLength)
	t, err := openTap(link, options.Port, snapLength)
	if err != nil {
		return fmt.Errorf("capture on link %s: %w", link, err)
	}
	defer t.conn.Close()

	s := sender{tap: t, options: options, began: time.Now()}
	encoder := gob.NewEncoder(out)
	if err := encoder.Encode(Start{Node: node, Link: link, SnapLength: snapLength}); err != nil {
		return err
	}
	for ctx.Err() == nil {
		next, err := s.next()
		if err != nil {
			return fmt.Errorf("capture on link %s: %w", link, err)
		}
		if next == (message{}) {
			continue
		}
		if err := encoder.Encode(next); err != nil || next.Ending != "" {
			return err
		}
	}
	return nil
}

// sender turns what a tap reads into messages.
type sender struct {
	tap     *tap
	options Options
	began   time.Time
	packets uint64
	wasIdle bool
}

// next returns the zero message if there is no news after a short wait.
func (s *sender) next() (message, error) {
	// This comes before the read, so that no packet is left in the socket at the end.
	ending, err := s.endingIfIdle()
	if err != nil {
		return message{}, err
	}
	p, err := s.tap.read(idleCheck)
	if err != nil {
		return message{}, err
	}
	lost, err := s.tap.lost()
	if err != nil {
		return message{}, err
	}
	s.wasIdle = p == nil
	if s.wasIdle {
		return message{Lost: lost, Ending: ending}, nil
	}
	// The packet's own time counts, so that a slow client still gets those that have waited for it.
	if s.isOver(p.Time) {
		return message{Lost: lost, Ending: LimitReached}, nil
	}
	s.packets++
	if s.packets == s.options.Count {
		return message{Packet: p, Lost: lost, Ending: LimitReached}, nil
	}
	return message{Packet: p, Lost: lost}, nil
}

func (s *sender) endingIfIdle() (Ending, error) {
	if !s.wasIdle {
		return "", nil
	}
	if s.isOver(time.Now()) {
		return LimitReached, nil
	}
	deleted, err := s.tap.linkDeleted()
	if deleted {
		return LinkDeleted, nil
	}
	return "", err
}

func (s *sender) isOver(now time.Time) bool {
	return s.options.Duration > 0 && now.Sub(s.began) > s.options.Duration
}
