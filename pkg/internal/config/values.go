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
	kind   string
	String func() string
	set    func(string) error
}

const (
	kindBool = "bool"
	kindList = "list"
)

func oneOf[T ~string](target *T, choices ...T) value {
	return value{String: func() string { return string(*target) }, set: func(text string) error {
		if !slices.Contains(choices, T(strings.ToLower(text))) {
			var names []string
			for _, c := range choices {
				names = append(names, string(c))
			}
			return fmt.Errorf("it must be one of %s", strings.Join(names, ", "))
		}
		*target = T(strings.ToLower(text))
		return nil
	}}
}

func number(target *int, least, most int, orZero bool) value {
	return value{String: func() string { return strconv.Itoa(*target) }, set: func(text string) error {
		n, err := strconv.Atoi(text)
		if err != nil || (n < least || n > most) && (n != 0 || !orZero) {
			return fmt.Errorf("it must be a whole number from %d to %d", least, most)
		}
		*target = n
		return nil
	}}
}

func boolean(target *bool) value {
	return value{kindBool, func() string { return strconv.FormatBool(*target) }, func(text string) error {
		switch strings.ToLower(text) {
		case "true", "yes", "on":
			*target = true
		case "false", "no", "off":
			*target = false
		default:
			return errors.New("it must be true or false")
		}
		return nil
	}}
}

func prefixes(target *[]netip.Prefix) value {
	text := func() string {
		var parts []string
		for _, p := range *target {
			parts = append(parts, p.String())
		}
		return strings.Join(parts, ",")
	}
	return value{kindList, text, func(text string) error {
		var list []netip.Prefix
		for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }) {
			p, err := netip.ParsePrefix(part)
			if err != nil || p.Addr().Is4In6() {
				return fmt.Errorf("%.80q is not a CIDR such as 10.244.0.0/16", part)
			}
			list = append(list, p.Masked())
		}
		slices.SortFunc(list, netip.Prefix.Compare)
		*target = slices.Compact(list)
		return nil
	}}
}

var interfaceName = regexp.MustCompile(`^[\w.@+-]{0,15}$`)

func underlay(target *string) value {
	return value{String: func() string { return *target }, set: func(text string) error {
		if _, err := netip.ParseAddr(text); err == nil {
			return errors.New("it must be an interface name or a CIDR; for one address, add /32 or /128")
		}
		if _, err := netip.ParsePrefix(text); err != nil && !interfaceName.MatchString(text) {
			return errors.New("it must be an interface name such as eth1, or a CIDR such as 192.168.56.0/24")
		}
		*target = text
		return nil
	}}
}

func level(target *zapcore.Level) value {
	return value{String: func() string { return target.String() }, set: func(text string) error {
		l, err := zapcore.ParseLevel(text)
		if err != nil || l > zapcore.ErrorLevel {
			return errors.New("it must be one of debug, info, warn, error")
		}
		*target = l
		return nil
	}}
}
