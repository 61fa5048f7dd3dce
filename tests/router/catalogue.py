from callgate.tools import Tool


def make(name, description="", **properties):
    parameters = {"type": "object", "properties": properties}
    return Tool.from_schema(name, description, parameters, lambda arguments, ctx: None)


def names(tools):
    return [tool.name for tool in tools]


TOOLS = [
    make("ping", "Check that the server answers."),
    make("billing.refundOrder", "Send money back to a customer."),
    make("getHTTPStatus"),
    make("GitHub"),
    make("who_am_i"),
    make("turn_on", "Switch a lamp."),
    make("turn_off", "Switch a lamp."),
    make("t1", postal_code={"type": "string"}),
    make("t2", x={"type": "string", "description": "The passenger's surname."}),
    make("t3", x={"type": "array", "items": {"anyOf": [{"enum": ["celsius", 3, None]}]}}),
    make("t4", "Réserver un hôtel."),
    make("ko_weather", "도시의 현재 날씨를 조회합니다."),
    make("ko_books", "도서관에서 책을 빌립니다."),
    make("zh_flights", "查询两个城市之间的航班。"),
    make("zh_stocks", "获取股票的最新价格。"),
    make("ja_calendar", "カレンダーに予定を追加します。"),
    make("ja_mail", "メールを送信します。"),
]

CJK_QUERIES = [
    ("서울 날씨가 어때?", "ko_weather"),
    ("책 좀 줘", "ko_books"),
    ("明天去上海的航班有哪些", "zh_flights"),
    ("苹果股票多少钱", "zh_stocks"),
    ("明日の予定をｶﾚﾝﾀﾞｰに入れて", "ja_calendar"),
    ("田中さんにメールして", "ja_mail"),
]
