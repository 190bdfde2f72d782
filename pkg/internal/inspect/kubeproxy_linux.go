package inspect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

const (
	// kubeProxyAddress is where kube-proxy tells its mode, unless it is configured otherwise.
	kubeProxyAddress = "127.0.0.1:10249"
	kubeProxyTimeout = 2 * time.Second

	// In its nftables mode kube-proxy has a table, in its iptables mode a chain, and in its IPVS mode a link.
	kubeProxyTable = "kube-proxy"
	canaryTable    = "mangle"
	canaryChain    = "KUBE-PROXY-CANARY"
	ipvsLink       = "kube-ipvs0"

	// lockWaitSeconds is how long iptables waits for another program's lock.
	lockWaitSeconds = 5
)

// kubeProxy is what there is of kube-proxy on this node.
type kubeProxy struct {
	running bool
	// rules names the places where it has any. They stay when it stops.
	rules []string
}

// kubeProxyFamily says where kube-proxy keeps the rules of one address family.
type kubeProxyFamily struct {
	number nftables.TableFamily
	// name is nft's, and iptables the program's.
	name, iptables string
	// legacyTablesFile lists the tables that the legacy backend has.
	legacyTablesFile string
}

var kubeProxyFamilies = []kubeProxyFamily{
	{nftables.TableFamilyIPv4, "ip", "iptables", "/proc/self/net/ip_tables_names"},
	{nftables.TableFamilyIPv6, "ip6", "ip6tables", "/proc/self/net/ip6_tables_names"},
}

// findKubeProxy lists no rules, of which kube-proxy may have very many. With an error, it still returns what it has found.
func findKubeProxy(ctx context.Context) (kubeProxy, error) {
	proxy := kubeProxy{running: kubeProxyAnswers(ctx)}
	var errs error
	record := func(place string, look func() (bool, error)) {
		found, err := look()
		if err != nil {
			errs = errors.Join(errs, fmt.Errorf("%s: %w", place, err))
		} else if found {
			proxy.rules = append(proxy.rules, place)
		}
	}
	for _, family := range kubeProxyFamilies {
		record("nftables table "+family.name+" "+kubeProxyTable, family.hasTable)
		record("chains in "+family.iptables+"-nft", family.hasCanary)
		record("chains in "+family.iptables+"-legacy", family.hasLegacyCanary)
	}
	if _, err := net.InterfaceByName(ipvsLink); err == nil {
		proxy.rules = append(proxy.rules, "the IPVS link "+ipvsLink)
	}
	return proxy, errs
}

func kubeProxyAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, kubeProxyTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+kubeProxyAddress+"/proxyMode", nil)
	if err != nil {
		return false
	}
	// A bare transport follows no redirect, and uses no HTTP proxy.
	transport := &http.Transport{DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (f kubeProxyFamily) hasTable() (bool, error) {
	_, err := new(nftables.Conn).ListTableOfFamily(kubeProxyTable, f.number)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

func (f kubeProxyFamily) hasCanary() (bool, error) {
	// The library's lookup of one chain does not tell a missing chain from a failure.
	chains, err := new(nftables.Conn).ListChainsOfTableFamily(f.number)
	isCanary := func(chain *nftables.Chain) bool { return chain.Table.Name == canaryTable && chain.Name == canaryChain }
	return slices.ContainsFunc(chains, isCanary), err
}

// hasLegacyCanary runs iptables only if the table exists, since merely listing it would create it.
func (f kubeProxyFamily) hasLegacyCanary() (bool, error) {
	tables, _ := os.ReadFile(f.legacyTablesFile) // a kernel without that backend has no such file
	if !slices.Contains(strings.Fields(string(tables)), canaryTable) {
		return false, nil
	}
	legacy, err := iptables.New(iptables.Path(f.iptables+"-legacy"), iptables.Timeout(lockWaitSeconds))
	if err != nil {
		return false, err
	}
	return legacy.ChainExists(canaryTable, canaryChain)
}
