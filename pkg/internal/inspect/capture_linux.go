package inspect

import (
	"fmt"
	"io"
	"slices"

	"github.com/plait-net/plait/pkg/internal/capture"
)

// capture sends the packets of a pod's veth, as the host's end sees them.
func (n *node) capture(out io.Writer) error {
	link, err := n.linkToCapture()
	if err != nil {
		return err
	}
	return capture.Send(n.ctx, n.name(), link, n.request.Capture.Options, out)
}

func (n *node) linkToCapture() (string, error) {
	wanted := n.request.Capture
	pods, err := n.pods()
	if err != nil {
		return "", err
	}
	link := ""
	for _, pod := range pods {
		if pod.Name == wanted.Pod && (link == "" || slices.Contains(pod.Addresses, wanted.Address)) {
			link = pod.Link
		}
	}
	if link == "" {
		const text = "pod %s has no link of Plait's on %s: it is not running, or has another network"
		return "", fmt.Errorf(text, wanted.Pod, n.name())
	}
	return link, nil
}
