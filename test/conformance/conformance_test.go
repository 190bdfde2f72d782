// Package conformance runs the conformance suite of ClusterNetworkPolicy. It is a module of its own, so that the
// suite's dependencies do not become Plait's. TestConformance in test/kind makes a cluster for it.
package conformance

import (
	"flag"
	"fmt"
	"regexp"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/network-policy-api/conformance/tests"
	"sigs.k8s.io/network-policy-api/conformance/utils/suite"
	"sigs.k8s.io/network-policy-api/pkg/consts"
)

var (
	kubeconfig = flag.String("kubeconfig", "", "the kubeconfig of a cluster that will be thrown away")
	only       = flag.String("only", "", "run only the tests whose names match this regular expression")
)

var standard, experimental counts

// TestMain prints the counts last, below the long list of subtests.
func TestMain(m *testing.M) {
	m.Run()
	fmt.Println("The suite of network-policy-api", consts.BundleVersion)
	fmt.Println("Standard tests:", standard)
	fmt.Println("Experimental tests:", experimental)
}

func TestSuite(t *testing.T) {
	wanted, err := regexp.Compile(*only)
	must(t, err)
	var chosen []suite.ConformanceTest
	for _, test := range tests.ConformanceTests {
		countsOf(test).total++
		if wanted.MatchString(test.ShortName) {
			chosen = append(chosen, test)
		}
	}
	if len(chosen) == 0 {
		t.Fatalf("no test of the suite matches %q", *only)
	}

	s := newSuite(t)
	s.Setup(t)
	for _, test := range chosen {
		t.Run(test.ShortName, func(t *testing.T) {
			// This runs after the test's own clean-up, which can fail too.
			t.Cleanup(func() { countsOf(test).add(t) })
			test.Run(t, s)
		})
	}
	if passed := standard.passed + experimental.passed; passed != len(chosen) {
		t.Errorf("only %d of %d tests passed", passed, len(chosen))
	}
}

// newSuite leaves the suite its own manifests and timeouts.
func newSuite(t *testing.T) *suite.ConformanceTestSuite {
	// The suite cuts pods off and leaves its namespaces behind, so it must not fall back on the user's own cluster.
	if *kubeconfig == "" {
		t.Fatal("no -kubeconfig was given; make test-conformance makes a cluster and runs this")
	}
	config, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	must(t, err)
	clientSet, err := kubernetes.NewForConfig(config)
	must(t, err)
	objects, err := client.New(config, client.Options{})
	must(t, err)
	must(t, v1beta1.Install(objects.Scheme()))
	return suite.New(suite.Options{
		Client:     objects,
		ClientSet:  clientSet,
		KubeConfig: *config,
		SupportedFeatures: sets.New(
			suite.SupportClusterNetworkPolicy,
			suite.SupportClusterNetworkPolicyNamedPorts,
			suite.SupportClusterNetworkPolicyEgressNodePeers,
		),
	})
}

// counts is how the tests ended. The suite's own report would count a test as passed if -run had left it out.
type counts struct {
	total, passed, failed, skipped int
}

func countsOf(test suite.ConformanceTest) *counts {
	if suite.StandardFeatures.HasAll(test.Features...) {
		return &standard
	}
	return &experimental
}

func (c *counts) add(t *testing.T) {
	switch {
	case t.Failed():
		c.failed++
	case t.Skipped():
		c.skipped++
	default:
		c.passed++
	}
}

func (c counts) String() string {
	notRun := c.total - c.passed - c.failed - c.skipped
	return fmt.Sprintf("%d of %d passed, %d failed, %d skipped, %d not run", c.passed, c.total, c.failed, c.skipped, notRun)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
