package config

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/zap/zapcore"
)

// value reads and writes one setting as text.
type value struct {
	// kind is kindBool, kindList, or "" for any other single value.
	kind string
	get  func() string
	set  func(string) error
}

const (
	kindBool = "bool"
	kindList = "list"
)

func oneOf[T ~string](target *T, choices ...T) value {
	return value{
		get: func() string { return string(*target) },
		set: func(text string) error {
			choice := T(strings.ToLower(text))
			if !slices.Contains(choices, choice) {
				return fmt.Errorf("it must be one of %s", joinChoices(choices))
			}
			*target = choice
			return nil
		},
	}
}

func joinChoices[T ~string](choices []T) string {
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return strings.Join(names, ", ")
}

func number(target *int, least, most int) value {
	return value{
		get: func() string { return strconv.Itoa(*target) },
		set: func(text string) error {
			n, err := strconv.Atoi(text)
			if err != nil || n < least || n > most {
				return fmt.Errorf("it must be a whole number from %d to %d", least, most)
			}
			*target = n
			return nil
		},
	}
}

// numberOrZero is like number, but also takes 0, which leaves the choice to the agent.
func numberOrZero(target *int, least, most int) value {
	inRange := number(target, least, most)
	return value{
		get: inRange.get,
		set: func(text string) error {
			if n, err := strconv.Atoi(text); err == nil && n == 0 {
				*target = 0
				return nil
			}
			return inRange.set(text)
		},
	}
}

func boolean(target *bool) value {
	return value{
		kind: kindBool,
		get:  func() string { return strconv.FormatBool(*target) },
		set: func(text string) error {
			switch strings.ToLower(text) {
			case "true", "yes", "on":
				*target = true
			case "false", "no", "off":
				*target = false
			default:
				return errors.New("it must be true or false")
			}
			return nil
		},
	}
}

func prefixes(target *[]netip.Prefix) value {
	return value{
		kind: kindList,
		get:  func() string { return formatPrefixes(*target) },
		set: func(text string) error {
			list, err := parsePrefixes(text)
			if err != nil {
				return err
			}
			*target = list
			return nil
		},
	}
}

func formatPrefixes(list []netip.Prefix) string {
	texts := make([]string, len(list))
	for i, prefix := range list {
		texts[i] = prefix.String()
	}
	return strings.Join(texts, ",")
}

// parsePrefixes reads CIDRs that commas or spaces separate. It returns them sorted, and each once.
func parsePrefixes(text string) ([]netip.Prefix, error) {
	var list []netip.Prefix
	for part := range strings.FieldsFuncSeq(text, isSeparator) {
		prefix, err := netip.ParsePrefix(part)
		if err != nil || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("%.80q is not a CIDR such as 10.244.0.0/16", part)
		}
		list = append(list, prefix.Masked())
	}
	slices.SortFunc(list, netip.Prefix.Compare)
	return slices.Compact(list), nil
}

func isSeparator(r rune) bool { return r == ',' || r == ' ' }

// namespaceName is a DNS label, as Kubernetes requires.
var namespaceName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$`)

// namespaces takes names that commas or spaces separate. It keeps them sorted, and each once.
func namespaces(target *[]string) value {
	return value{
		kind: kindList,
		get:  func() string { return strings.Join(*target, ",") },
		set: func(text string) error {
			names := slices.Sorted(strings.FieldsFuncSeq(text, isSeparator))
			for _, name := range names {
				if !namespaceName.MatchString(name) {
					return fmt.Errorf("%.80q is not the name of a namespace, "+
						"which has up to 63 lower-case letters, digits and inner dashes", name)
				}
			}
			*target = slices.Compact(names)
			return nil
		},
	}
}

// interfaceName also matches the empty text, which stands for the node's address.
var interfaceName = regexp.MustCompile(`^[\w.@+-]{0,15}$`)

func underlay(target *string) value {
	return value{
		get: func() string { return *target },
		set: func(text string) error {
			if _, err := netip.ParseAddr(text); err == nil {
				return errors.New("it must be an interface name or a CIDR; for one address, add /32 or /128")
			}
			_, cidrErr := netip.ParsePrefix(text)
			if cidrErr != nil && !interfaceName.MatchString(text) {
				return errors.New("it must be an interface name such as eth1, or a CIDR such as 192.168.56.0/24")
			}
			*target = text
			return nil
		},
	}
}

func level(target *zapcore.Level) value {
	return value{
		get: func() string { return target.String() },
		set: func(text string) error {
			parsed, err := zapcore.ParseLevel(text)
			if err != nil || parsed > zapcore.ErrorLevel {
				return errors.New("it must be one of debug, info, warn, error")
			}
			*target = parsed
			return nil
		},
	}
}
