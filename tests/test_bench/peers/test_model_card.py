from bench.peers.model_card import find_prompt


def test_a_cards_prompt_is_text_and_never_a_template():
    assert find_prompt('p = Template("""Use {{ tools }} and {{ 6 * 7 }}""")') == ("Use ", " and {{ 6 * 7 }}")
